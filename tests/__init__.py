"""A package, so that tests/airflow is not imported under the name of Airflow itself."""
