"""Scripts behind the Make targets. They are not part of the package."""
