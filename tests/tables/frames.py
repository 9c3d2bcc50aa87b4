"""Real tables that ship in packages, with mixed columns and missing values."""

import numpy as np
import pandas as pd
from mlxtend.data import autompg_data
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

NUMBERS = ["cylinders", "displacement", "horsepower", "weight", "acceleration", "year"]


def cars():
    """Auto MPG (Quinlan 1993), with a seeded twentieth of two columns blanked: training rows, the rest, and targets."""
    x, miles = autompg_data()
    frame = pd.DataFrame(x[:, :6], columns=NUMBERS).astype({"cylinders": int, "year": int})
    frame["origin"] = np.array(["USA", "Europe", "Japan"])[x[:, 6].astype(int) - 1]
    frame["recent"] = frame.year > 77
    blank = np.random.default_rng(0).random((len(frame), 2)) < 0.05
    frame[["horsepower", "acceleration"]] = frame[["horsepower", "acceleration"]].mask(blank)
    train, held_out, target, _ = train_test_split(frame, miles, test_size=0.3, random_state=0)
    return train, held_out, target


def prepared(*steps):
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    columns = [("numbers", numbers, NUMBERS), ("words", OneHotEncoder(sparse_output=False), ["origin", "recent"])]
    return make_pipeline(ColumnTransformer(columns), *steps)


def words(miles):
    return np.array(["thirsty", "average", "frugal"])[np.digitize(miles, [18, 28])]


def run(circuit, table, **options):
    client = circuit.new_client()
    return client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(table)), numpy=True, **options)
