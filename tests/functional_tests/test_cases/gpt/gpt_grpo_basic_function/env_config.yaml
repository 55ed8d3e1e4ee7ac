- agent_type: CountdownAgent
  agent_args:
    dataset_file: ${TEST_FILES}/countdown.jsonl
  weight: 1.0
