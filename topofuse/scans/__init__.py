"""What only the importer and the renderer need: scans and their layouts, checks, questions and contact sheets."""
