# prometheus --config.file configs/monitoring/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: fastdeploy_dp  # the alerts look for this name
    # With an API key, which any target but localhost needs:
    # authorization: {credentials_file: /etc/prometheus/fastdeploy_dp.key}
    static_configs:
      # List only one port per deployment. Every API server reports the totals, so more would count double.
      - targets: ["127.0.0.1:8000"]
