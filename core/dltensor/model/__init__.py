"""The vocabulary that every other layer shares. Importing it never imports numpy."""
