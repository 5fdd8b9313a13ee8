- id: memory-dream
  name: memory-dream
  description: Fail on errors in the project's Claude Code memory
  entry: memory-dream .claude/memory --missing-ok --format concise --fail-on error
  language: python
  minimum_pre_commit_version: "3.2.0"
  stages: [pre-commit]
  always_run: true
  pass_filenames: false
