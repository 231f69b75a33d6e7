"""`python -m regdsl` is the `regdsl` command."""

from regdsl.cli import main

if __name__ == "__main__":
    main()
