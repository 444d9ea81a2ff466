"""The modules that the table scripts and the recipe share."""
