"""The card as the judge: it tries each operation's candidates on a job's own shapes, and the fastest right one wins."""
