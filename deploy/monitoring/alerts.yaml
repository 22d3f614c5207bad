# Prometheus alerting rules. They expect the scrape job to be named cloud-controller.
groups:
  - name: cloud-controller
    rules:
      - alert: CloudControllerHasNoLeader
        expr: absent(leader_election_master_status{job="cloud-controller"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica leads, so new Nodes and Services wait.
      - alert: LoadBalancersFail
        expr: max(cloud_controller_services{state="failing"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A Service has no working load balancer. Run cloud-controller doctor.
      - alert: LoadBalancersHaveNoHealthyBackend
        expr: max(cloud_controller_service_backends{state="down"}) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A Service has an address and answers nothing. Run cloud-controller doctor.
      - alert: LoadBalancersHaveDrifted
        expr: max(cloud_controller_services{state="drifted"}) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The cloud differs from what a Service asks for. Run cloud-controller plan.
      - alert: CloudControllerIsSlow
        expr: max by (name) (workqueue_longest_running_processor_seconds{job="cloud-controller"}) > 900
        labels: {severity: warning}
        annotations:
          summary: Work in the queue {{ $labels.name }} has run for over 15 minutes.
      - alert: AwsThrottlesCloudController
        expr: sum(rate(cloudprovider_aws_api_throttled_requests_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The account has used up its rate of API calls.
      - alert: AzureThrottlesCloudController
        expr: sum(rate(cloudprovider_azure_api_request_throttled_count[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The subscription has used up its rate of API calls.
