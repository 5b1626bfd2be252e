# The built-in `browser` image: ../Dockerfile's, with Debian's Chromium and Playwright.
ARG BASE
FROM ${BASE}

# gVisor is the sandbox, and Chromium's own does not start inside it. The other flags keep Chromium
# from calling Google, which would show up as denials.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        -o Dpkg::Options::=--force-unsafe-io chromium fonts-liberation fonts-noto-color-emoji \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
 && echo 'CHROMIUM_FLAGS="$CHROMIUM_FLAGS --no-sandbox --disable-gpu --disable-dev-shm-usage \
--no-first-run --disable-background-networking --disable-component-update"' > /etc/chromium.d/midwatch

# The wheel holds the Node library too. Node finds /node_modules from any folder, with `require` and
# with `import`. Debian's Chromium is linked where `playwright install` would put Playwright's own.
ARG PIP_INDEX_URL
ENV PLAYWRIGHT_BROWSERS_PATH=/opt/playwright
COPY authorities.pem /tmp/
RUN pip install --no-cache-dir --cert /tmp/authorities.pem --only-binary :all: playwright==1.66.1 \
 && driver=$(echo /usr/local/lib/python3*/dist-packages/playwright/driver) \
 && ln -sf /usr/bin/node $driver/node \
 && mkdir /node_modules \
 && ln -s $driver/package /node_modules/playwright \
 && ln -s $driver/package /node_modules/playwright-core \
 && node -e ' \
        const {registry} = require("playwright/lib/coreBundle").registry; \
        for (const name of ["chromium", "chromium-headless-shell"]) { \
            const link = registry.findExecutable(name).executablePath(); \
            fs.mkdirSync(path.dirname(link), {recursive: true}); \
            fs.symlinkSync("/usr/bin/chromium", link); \
        }' \
 && rm -rf /tmp/*
