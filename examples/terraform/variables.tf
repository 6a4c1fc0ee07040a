variable "repositories" {
  description = "Git repositories by name. The applications are dealt over them in turn."
  type        = map(string)
  default     = { examples = "https://github.com/argoproj/argocd-example-apps.git" }
}

variable "path" {
  description = "The folder to deploy, in each repository."
  type        = string
  default     = "guestbook"
}

variable "team" {
  description = "The project's name, and the start of each application's."
  type        = string
  default     = "shop"
}

variable "application_count" {
  type    = number
  default = 2
}

variable "argocd_namespace" {
  type    = string
  default = "argocd"
}
