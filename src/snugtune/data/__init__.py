"""From files to rows to tokens to packs."""
