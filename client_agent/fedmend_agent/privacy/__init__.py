"""The site's privacy ledger: a budget and a noise secret for each private study."""
