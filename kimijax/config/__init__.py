"""Every setting, as frozen pydantic configs. Importing them imports no JAX."""
