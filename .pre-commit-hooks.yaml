- id: trainlint
  name: trainlint
  description: Checks the training runs that read the staged files.
  entry: trainlint check --affected
  language: python
  # A run can read a file of any name: a script with no suffix, a lock file, a host file.
  types: [text]
  # A commit that only deletes a config gives the hook no file.
  always_run: true
  # Each call analyses the whole project, so the files go to one call.
  require_serial: true
