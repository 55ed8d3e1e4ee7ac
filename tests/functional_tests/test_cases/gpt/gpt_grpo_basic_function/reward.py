def share_of_yes(completion, row):
    return completion.split().count("yes") / 6
