// The whole emulator as one translation unit, so that its parts inline into each other.
#include "threads.cpp"
#include "races.cpp"
#include "memory.cpp"
#include "numbers.cpp"
#include "matrix.cpp"
#include "tma.cpp"
