"""`kgen tune`: times the most promising schedules, and keeps the fastest in a table."""
