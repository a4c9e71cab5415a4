INLINE void atomic_max(s32* at, s32 x) {
  s32& most = *static_cast<s32*>(emu::global(at, sizeof(s32), sizeof(s32), true));
  most = x > most ? x : most;
}
