"""The API's results as HTML. Every piece of text from outside is escaped here, so that it stays text."""
