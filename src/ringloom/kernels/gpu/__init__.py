"""Plans as Triton kernels: `fusion` groups steps, `render` writes them, `linker` orders them, `runtime` launches."""
