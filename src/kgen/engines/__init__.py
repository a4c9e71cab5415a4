"""Schedules, their cost, and their lowering to source and plans. Each shape of kernel has a package here."""
