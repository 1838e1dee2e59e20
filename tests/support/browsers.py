"""Drives headless Chromium and Firefox through WebDriver, with no access beyond 127.0.0.1."""

import shutil
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput

from tests.support.polling import wait_until

TIMEOUT_SECONDS = 60
VIEWPORTS = {
    "desktop": (1280, 720),
    "tablet": (768, 1024),
    "phone": (390, 664),
    "phone-landscape": (667, 331),
    "zoomed-laptop": (683, 330),  # 1366 × 768 at 200%, less the browser's toolbars.
}
PROGRAMS = {"chromium": ("chromium", "chromedriver"), "firefox": ("firefox-esr", "geckodriver")}
_CHROMIUM_ARGUMENTS = (
    "--headless",
    "--no-sandbox",  # CI runs as root.
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-breakpad",
    "--no-proxy-server",
    "--touch-events=enabled",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
_FIREFOX_PREFERENCES = {
    "app.normandy.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "toolkit.telemetry.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,  # No DNS over HTTPS.
    "dom.ipc.processPrelaunch.enabled": False,
    "dom.w3c_touch_events.enabled": 1,
}
_REPORT_VIOLATIONS = """() => {
  const fail = (message) => reportError(new Error(message));
  addEventListener("securitypolicyviolation", (event) => fail(`CSP: ${event.violatedDirective}`));
  new PerformanceObserver((list) => {
    for (const { name } of list.getEntries()) {
      if (!["127.0.0.1", ""].includes(new URL(name).hostname)) fail(`request to ${name}`);
    }
  }).observe({ type: "resource" });
}"""
_FIND_ELEMENTS = """const elements = [...document.querySelectorAll(arguments[0])].filter(
  (element) => element.checkVisibility({ visibilityProperty: true })
    && (element.innerText ?? element.textContent).includes(arguments[1]));"""


def find_missing_programs(browser_name):
    """Return the programs that `launch_browser(browser_name)` needs and that are not on PATH."""
    return [program for program in PROGRAMS[browser_name] if not shutil.which(program)]


def launch_browser(browser_name):
    """Return a WebDriver, which is a context manager, for "chromium" or "firefox".

    The paths are explicit, so Selenium Manager, which downloads and reports usage, never runs.
    """
    browser_path, driver_path = map(shutil.which, PROGRAMS[browser_name])
    if browser_name == "chromium":
        options, service = webdriver.ChromeOptions(), webdriver.ChromeService(driver_path)
        options.arguments.extend(_CHROMIUM_ARGUMENTS)
        driver_type = webdriver.Chrome
    else:
        options, service = webdriver.FirefoxOptions(), webdriver.FirefoxService(driver_path)
        options.arguments.append("--headless")
        options.preferences.update(_FIREFOX_PREFERENCES)
        driver_type = webdriver.Firefox
    options.binary_location = browser_path
    options.accept_insecure_certs = options.enable_bidi = True
    return driver_type(options, service)


@contextmanager
def open_page(driver, viewport="desktop"):
    """Yield a Page with its own cookies and storage, as another person's browser has.

    On exit, assert that it had no script error or CSP violation, and requested only 127.0.0.1.
    """
    user_context = driver.browser.create_user_context()
    errors = []
    handler_id = driver.script.add_javascript_error_handler(lambda entry: errors.append(entry.text))
    try:
        driver.script.add_preload_script(_REPORT_VIOLATIONS, user_contexts=[user_context])
        window = driver.browsing_context.create("window", user_context=user_context)
        page = Page(driver, window, errors)
        page.set_viewport(viewport)
        yield page
    finally:
        driver.script.remove_javascript_error_handler(handler_id)
        driver.browser.remove_user_context(user_context)
    assert not errors, errors


class Page:
    """One browser window. A `selector` is CSS, and matches rendered elements that contain `text`.

    Methods that need one element wait for it to appear, and use the first match. A test that
    provokes script errors clears the list `errors`.
    """

    def __init__(self, driver, window, errors):
        self.errors = errors
        self._driver = driver
        self._window = window

    @property
    def driver(self):
        """The WebDriver, switched to this window, for `current_url`, `refresh` and so on."""
        if getattr(self._driver, "active_window", None) != self._window:
            self._driver.switch_to.window(self._window)
            self._driver.active_window = self._window
        return self._driver

    def set_viewport(self, viewport):
        """Resize the page to `viewport`, a key of VIEWPORTS."""
        width, height = VIEWPORTS[viewport]
        self.driver.browsing_context.set_viewport(self._window, {"width": width, "height": height})

    def open_url(self, url):
        self.driver.get(url)

    def run_script(self, script, *arguments):
        """Return the result of the function body `script`, awaited if it is a promise."""
        return self.driver.execute_script(script, *arguments)

    def find_elements(self, selector, text=""):
        return self.run_script(f"{_FIND_ELEMENTS} return elements", selector, text)

    def wait_for_element(self, selector, text=""):
        """Return the first match, once there is one."""
        try:
            return wait_until(lambda: self.find_elements(selector, text), TIMEOUT_SECONDS, 0.05)[0]
        except AssertionError:
            content = self.get_texts("body")
            raise AssertionError(f"no {selector} contains {text!r} in {content}") from None

    def get_texts(self, selector):
        """Return the text of every match, without waiting."""
        script = f"{_FIND_ELEMENTS} return elements.map((e) => e.innerText ?? e.textContent)"
        return self.run_script(script, selector, "")

    def get_text(self, selector):
        return wait_until(lambda: self.get_texts(selector), TIMEOUT_SECONDS, 0.05)[0]

    def list_obscured(self, selector):
        """Return the text of each match whose centre is off screen, clipped or covered."""
        script = """return elements.filter((element) => {
          const { x, y, width, height } = element.getBoundingClientRect();
          return !element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }).map((element) => element.innerText)"""
        return self.run_script(_FIND_ELEMENTS + script, selector, "")

    def has_horizontal_overflow(self):
        script = "const root = document.documentElement; return root.scrollWidth > root.clientWidth"
        return self.run_script(script)

    def click_element(self, selector, text=""):
        self.wait_for_element(selector, text).click()

    def fill_input(self, selector, value):
        element = self.wait_for_element(selector)
        element.clear()
        element.send_keys(value)

    def press_key(self, key):
        """Press a character, a name in selenium's Keys, or a chord such as "CONTROL+z"."""
        keys = [getattr(Keys, name, name) for name in (key.split("+") if key != "+" else key)]
        actions = ActionChains(self.driver, duration=0)
        for name in keys:
            actions.key_down(name)
        for name in reversed(keys):
            actions.key_up(name)
        actions.perform()

    def tap_element(self, selector, text=""):
        """Scroll the element into view, and tap its centre with one finger."""
        element = self.wait_for_element(selector, text)
        self.run_script("arguments[0].scrollIntoView({ block: 'nearest' })", element)
        self.move_pointers(element, [(0, 0)])

    def move_pointers(self, element, *paths, kind="touch"):
        """Press one pointer for each of `paths`, move them together, and release them.

        A path is a list of (x, y) offsets from the centre of `element`. `kind` may be "mouse".
        """
        builder = ActionBuilder(self.driver, PointerInput(kind, f"{kind}-0"))
        for index, (start, *points) in enumerate(paths):
            if index:
                builder.add_pointer_input(kind, f"{kind}-{index}")
            pointer = builder.pointer_inputs[index]
            pointer.create_pointer_move(0, *start, origin=element)
            pointer.create_pointer_down(button=0)
            for point in points:
                pointer.create_pointer_move(0, *point, origin=element)
            pointer.create_pointer_up(0)
        builder.perform()
