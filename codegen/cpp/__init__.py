"""Our own C++ loops, for the cases that Inductor's C++ generator cannot express well."""
