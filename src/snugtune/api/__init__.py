"""What `import snugtune` and the command line call: each module puts the lower rooms together for one command."""
