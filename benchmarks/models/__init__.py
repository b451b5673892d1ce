"""The whole models that ``inductor-ext bench --models`` measures."""
