"""Names that export and upload share. They stand apart so that uploading needs no torch."""

HEADS_FOLDER = "heads"
UNPUBLISHED = "PATH_OR_HUB_ID"  # In a card's usage snippet, until the upload puts the repository's id there.
