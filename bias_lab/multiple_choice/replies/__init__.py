"""The reply parser, which finds the option that a reply selects."""
