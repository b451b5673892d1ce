"""The modules that every other folder may import. They import no other folder of this package."""
