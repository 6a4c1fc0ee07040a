# argotether exec --core -- terraform apply

terraform {
  required_providers {
    argocd = {
      source  = "argoproj-labs/argocd"
      version = "~> 7.16"
    }
  }
}

# Empty on purpose: `argotether exec` sets the address and the token.
provider "argocd" {}

resource "argocd_repository" "source" {
  for_each = var.repositories

  name = each.key
  repo = each.value
}

resource "argocd_project" "team" {
  metadata {
    name      = var.team
    namespace = var.argocd_namespace
  }

  spec {
    source_repos = values(var.repositories)

    destination {
      server    = "https://kubernetes.default.svc"
      namespace = "${var.team}-*"
    }

    role {
      name     = "ci"
      policies = ["p, proj:${var.team}:ci, applications, *, ${var.team}/*, allow"]
    }
  }
}

resource "argocd_project_token" "ci" {
  project = argocd_project.team.metadata[0].name
  role    = "ci"
}

resource "argocd_application" "service" {
  count = var.application_count

  metadata {
    name      = "${var.team}-${count.index}"
    namespace = var.argocd_namespace
  }

  spec {
    project = argocd_project.team.metadata[0].name

    source {
      repo_url        = values(argocd_repository.source)[count.index % length(var.repositories)].repo
      path            = var.path
      target_revision = "HEAD"
    }

    destination {
      server    = "https://kubernetes.default.svc"
      namespace = "${var.team}-${count.index}"
    }
  }
}

output "ci_token" {
  value     = argocd_project_token.ci.jwt
  sensitive = true
}
