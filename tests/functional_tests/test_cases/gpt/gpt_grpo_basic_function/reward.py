def capitalised_words(completion, row):
    return sum(word[0].isupper() for word in completion.split()) / 6
