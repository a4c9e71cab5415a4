"""The main engine on Hopper, and all that only it uses: TMA, packed operands, and convolutions by im2col."""
