"""What the five scripts share. docs/interface.md lists the public names; everything else is internal."""

__version__ = "0.1.0"
