"""Other tools' interfaces, so that their users move over by changing an import."""
