"""`kgen export`: a C library that needs neither Python nor a compiler at run time."""
