global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  # One target. Every ingress replica gives the totals of all, so scraping each would multiply them.
  - job_name: roundhouse
    authorization: {credentials_file: /etc/prometheus/roundhouse-api-key}
    static_configs:
      - targets: [roundhouse-serve-svc:8000]
