scorers: {correct: {type: math}}
