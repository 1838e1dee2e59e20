"""The site's side of a grant: its worklist, the readers' answers, and their export and import."""
