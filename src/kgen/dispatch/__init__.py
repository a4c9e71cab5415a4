"""Which instance serves these sizes? One answer, for calls from Python and for the C library."""
