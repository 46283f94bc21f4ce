# From the repository's root: docker build -t hookhold-example-app deploy/app
FROM python:3.13-slim
COPY app.py /app.py
USER 65532:65532
CMD ["python3", "/app.py", "0.0.0.0:3000"]
