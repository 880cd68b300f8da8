"""What a user does in Airflow's UI."""


def log_in(page, airflow, path, user="admin"):
    page.goto(f"{airflow.url}/{path}")
    page.locator("input[name=username]").fill(user)
    page.locator("input[name=password]").fill(airflow.password if user == "admin" else airflow.viewers_password)
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_url(f"{airflow.url}/{path}")


def press(tab, title):
    tab.locator("summary", has_text=title).click()
    tab.get_by_role("button", name="Confirm").filter(visible=True).click()


def shoot(page, name):
    page.screenshot(path=page.shots / f"{name}.png")
