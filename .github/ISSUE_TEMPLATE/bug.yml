name: Bug report
description: A launch that fails, wrong output, or a server that is slower than it should be
labels: [bug]
body:
  - type: textarea
    id: what
    attributes:
      label: What happened, and what did you expect?
      description: Include the launch command, less any key, and the plugin's start-up line.
    validations: {required: true}
  - type: textarea
    id: doctor
    attributes:
      label: The doctor's report
      description: >-
        Run `dspark doctor --serve --target <target> --drafter <drafter> -- <the engine's flags>` in the server's
        environment. Its report holds no prompt and no answer. If it cannot start, give the output of `dspark doctor`.
      render: text
    validations: {required: true}
  - type: textarea
    id: status
    attributes:
      label: The output of `dspark status --url <server>`, if the server is running
      render: text
  - type: dropdown
    id: stock
    attributes:
      label: Does it also happen with `DSPARK_PLUGIN=off`?
      options: [Not tried, "No", "Yes"]
