"""Images in rows: their files, their places in a chat, and the tokens that stand for them."""
