"""A package, so that its Airflow stops after its last test: an idle one goes on parsing its DAGs."""
