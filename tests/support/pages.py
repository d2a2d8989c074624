"""What a user does on the page."""

MARKUP = "<img src=x onerror=alert(1)>"


def press(page, name, role="button"):
    page.locator("#lowmem").get_by_role(role, name=name, exact=True).last.click()


def unfold(page, title):
    page.locator("#lowmem").get_by_role("button", name=title).click()


def fill(page, label, text):
    box = page.locator("#lowmem").get_by_label(label).locator("visible=true").first
    box.fill(str(text))
    page.wait_for_timeout(150)  # Nobody leaves a box in the instant of their last key, and Gradio counts on that.
    box.blur()


def choose(page, label, option):
    page.locator("#lowmem").get_by_label(label, exact=True).locator("visible=true").first.click()
    page.get_by_role("option", name=option).first.click()


def drop(page, path):
    page.locator("#lowmem-drop input[type=file]").set_input_files(path)
