- id: memory-dream
  name: memory-dream
  description: Fail on errors in the project's Claude Code memory
  entry: memory-dream --format concise --fail-on error
  language: python
  files: ^\.claude/memory/
  pass_filenames: false
