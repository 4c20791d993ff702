"""The accelerators that the kernels know: their data sheets, topologies and JAX plugins."""
