# The guest agent, on top of ../Dockerfile's image or an operator's own.
ARG BASE
FROM ${BASE}
USER root
COPY midwatch /opt/midwatch/midwatch
RUN ["/usr/bin/python3", "-I", "-S", "-c", "import sys; sys.path.insert(0, '/opt/midwatch'); from midwatch.sandbox_image.agent.install import main; main()"]
ENTRYPOINT ["/usr/bin/python3", "-I", "-S", "-c", "import sys; sys.path.insert(0, '/opt/midwatch'); from midwatch.sandbox_image.agent.bundle import start; start()"]
