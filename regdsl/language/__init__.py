"""The spec language: nodes, the function registry, argument checking, parsing and printing."""
