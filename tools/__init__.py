"""Tools for testing and measuring. `README.md` lists them."""
