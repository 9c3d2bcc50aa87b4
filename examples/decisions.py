"""From a CSV file and a fitted pipeline to encrypted decisions: python examples/decisions.py FILE.csv TARGET_COLUMN"""

import sys

import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import ringloom as rl

table = pd.read_csv(sys.argv[1])
train, test, labels, _ = train_test_split(table.drop(columns=sys.argv[2]), table[sys.argv[2]], random_state=0)
numbers, words = make_column_selector(dtype_include="number"), make_column_selector(dtype_exclude="number")
columns = make_column_transformer((SimpleImputer(), numbers), (OneHotEncoder(handle_unknown="ignore"), words))
pipeline = make_pipeline(columns, RandomForestClassifier(10, max_depth=3, random_state=0)).fit(train, labels)

circuit = rl.build(pipeline, test, calibration=train)  # the server returns the class, and keeps the scores
client = circuit.new_client()
decisions = client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(test)), numpy=True)
print(circuit.report())
print(f"{(decisions == pipeline.predict(test)).sum()} of {len(test)} decisions equal scikit-learn's: {decisions[:5]}")
