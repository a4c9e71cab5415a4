"""Front ends for other tools' files. Each builds the same kernels as the parser."""
