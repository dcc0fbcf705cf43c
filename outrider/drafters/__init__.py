"""Ways to propose draft tokens, one file for each method. `base` is their interface, and `tree` mixes them."""
