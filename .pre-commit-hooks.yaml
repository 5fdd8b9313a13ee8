- id: memory-dream-changed
  name: memory-dream (this commit)
  description: Fail when a commit makes a claim in the project's Claude Code memory false, or brings a fault into it
  entry: memory-dream --changed HEAD --missing-ok --format concise --fail-on warning
  language: python
  minimum_pre_commit_version: "3.2.0"
  stages: [pre-commit]
  always_run: true
  pass_filenames: false
- id: memory-dream
  name: memory-dream
  description: Fail on errors in the project's Claude Code memory
  entry: memory-dream .claude/memory --missing-ok --format concise --fail-on error
  language: python
  minimum_pre_commit_version: "3.2.0"
  stages: [pre-commit]
  always_run: true
  pass_filenames: false
